// A viewer for the message stream of handlers.py, with run status, exports and links.

const initialLink = { command: new URLSearchParams(location.search).get("tab") ?? "compare", position: getPositionFromUrl() };

/** Serializes a request without its sequence number, so that two requests can be compared. */
const serializeInputs = ({ sequence_number, ...inputs } = {}) => JSON.stringify(inputs);

class LiveViewer extends Viewer {
  supportsDrawing = true;
  visibleAssetKeys = new Set();
  requestCount = 0;
  hasNewError = false; // Whether an error message has appeared since the user's last input.
  responseNumber = 0; // The highest sequence number of any response.

  /** `requestExport` sends an export request, whose response is passed to `saveExport`. */
  constructor(root, command, formats, requestExport) {
    super(root);
    this.command = root.dataset.command = command;
    this.tabElement = root.closest(".tab-view");
    if (command === initialLink.command) this.player.selectedPosition = initialLink.position;
    this.player.onPositionChange = () => this.syncUrl();
    const onExport = (format) => {
      const formatName = format.toUpperCase(), options = this.exportButtons.getOptions(this.player.pausedPosition);
      this.showMessage(`«Exporting ${formatName}»`);
      requestExport({ ...this.runInfo, sequence_number: this.allocateSequenceNumber(), format, export_options: options });
    };
    this.exportButtons = new ExportButtons(this.findElement(".exports"), formats, onExport, () => this.copyLink());
    for (const type of ["pointerdown", "keydown", "input", "paste", "drop"]) {
      document.addEventListener(type, () => { this.hasNewError = false; }, true);
    }
  }

  /** Scrolls an error into view, and keeps it until the next input, even if another upload succeeds. */
  showMessage(text, isError = false) {
    if (this.hasNewError && !isError) return;
    this.hasNewError = isError;
    super.showMessage(text, isError);
    if (isError) this.findElement(".message").scrollIntoView({ block: "nearest" });
  }

  allocateSequenceNumber() {
    this.requestCount += 1;
    return this.requestCount;
  }

  /** Updates the status line and the progress bar. */
  setStatus(state, text, progressFraction) {
    this.root.dataset.state = state;
    this.isStopped = state === "stopped";
    this.findElement(".status").textContent = text;
    this.findElement("progress").value = progressFraction ?? 0;
  }

  /** Returns a RunRequest. The visible scene's assets are listed as cached, and all others evicted. */
  createRunRequest(inputs, isAutomatic) {
    this.assets = new Map([...this.assets].filter(([key]) => this.visibleAssetKeys.has(key)));
    if (serializeInputs(inputs) !== serializeInputs(this.latestRequest)) this.showMessage("");
    this.latestRequest = { ...inputs, sequence_number: this.allocateSequenceNumber() };
    this.updateOutdatedState();
    this.syncUrl(this.latestRequest);
    return { ...this.latestRequest, is_automatic: isAutomatic, cached_asset_keys: [...this.assets.keys()].join(" ") };
  }

  /** Stores `request` and the player position in the URL, if this viewer is visible. */
  syncUrl(request = this.urlRequest) {
    this.urlRequest = request;
    const position = this.player.keyframes.length ? this.player.pausedPosition : this.player.selectedPosition;
    if (request && this.root.offsetParent) storeInUrl(this.command, { ...request, position });
  }

  /** Dims the scene if its inputs differ from those of the latest request. */
  updateOutdatedState() {
    this.root.dataset.outdated = serializeInputs(this.latestRequest) !== serializeInputs(this.visibleRequest);
  }

  /** Handles one message of Handlers.stream_run. Dispatches "runend" when the latest run ends. */
  receiveMessage(message) {
    this.addAssets(message.assets);
    if (message.sequence_number < this.responseNumber) return; // It belongs to a replaced run.
    this.responseNumber = message.sequence_number;
    this.root.dataset.responseNumber = message.sequence_number;
    this.setStatus(message.state, message.status, message.progress_fraction);
    if (message.controls) this.updateControls(message.controls);
    if (message.scene) this.receiveScene(message); // Otherwise the previous scene stays visible.
    if (message.sequence_number !== this.latestRequest.sequence_number) return;
    // Remove a rejected value from the URL, or a reload would also lose the other settings.
    if (message.state === "error" && this.visibleRequest) this.syncUrl(this.visibleRequest);
    if (message.state !== "busy") this.root.dispatchEvent(new Event("runend", { bubbles: true }));
  }

  /** Shows the scene of `message`, unless it is empty or one of its assets is missing. */
  receiveScene(message) {
    const scene = JSON.parse(message.scene), assetKeys = message.asset_keys.split(" ").filter(Boolean);
    const isFinished = message.state === "done";
    if (assetKeys.some((key) => !this.assets.has(key))) {
      if (isFinished) ddim.scheduleRun(); // A message was dropped. A new request resends its assets.
      return;
    }
    if (!scene.keyframes.length && !scene.panel_rows.length) return;
    this.runInfo = message.run_info;
    this.visibleAssetKeys = new Set(assetKeys);
    this.root.dataset.sceneNumber = message.sequence_number;
    if (message.sequence_number === this.latestRequest.sequence_number) this.visibleRequest = this.latestRequest;
    this.updateOutdatedState();
    this.exportButtons.updateMenu(scene, isFinished);
    this.showScene(scene, this.runInfo.footer, isFinished);
    if (this.root.offsetHeight !== this.fittedHeight) this.fitToWindow();
  }

  /** Sets each control's label, and makes it inert if its setting has no effect. */
  updateControls(controls) {
    for (const [name, { label, is_unused: isUnused }] of Object.entries(controls)) {
      const [control, seedButton] = ["", "-new"].map((suffix) => document.getElementById(`${this.command}-${name}${suffix}`));
      if (control) setControlLabel(control, label);
      for (const element of [control, seedButton]) element?.toggleAttribute("inert", isUnused);
    }
  }

  /** Ignores the height of the advanced settings, so that opening them does not resize the tiles. */
  fitToWindow() {
    super.fitToWindow(this.tabElement.querySelector(".advanced-settings")?.offsetHeight);
    this.fittedHeight = this.root.offsetHeight;
  }

  /** Downloads the response of Handlers.export_figure, or shows its error. */
  saveExport({ format, content, error }) {
    this.exportButtons.clearBusyState(format);
    this.showMessage(error ?? "", Boolean(error));
    if (error) return;
    const href = URL.createObjectURL(new Blob([decodeBase64(content)]));
    Object.assign(document.createElement("a"), { href, download: `${this.command}.${format}` }).click();
    setTimeout(() => URL.revokeObjectURL(href), 60_000);
  }

  /** Copies a link to the visible scene, unless it uses an uploaded image. */
  async copyLink() {
    if (Object.values(this.runInfo.settings).some(isCustomImage)) {
      return this.showMessage("«A link cannot contain an uploaded image. Select an example, or share the PNG.»", true);
    }
    const link = buildLink(this.command, { ...this.runInfo, position: this.player.pausedPosition });
    this.showMessage(await copyLinkToClipboard(link));
  }
}
