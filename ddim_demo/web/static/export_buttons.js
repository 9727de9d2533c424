// The export buttons, and a menu with all formats and the fields of ExportOptions.

class ExportButtons {
  /** Renders into `root`. The first of `formats` also gets a button outside the menu. */
  constructor(root, formats, onExport, onCopyLink) {
    this.root = root;
    const renderField = (label, control) => h("label", {}, label, control);
    const formatButtons = formats.map((format) => h("button", { "data-format": format }, format.toUpperCase()));
    patchChildren(root, [
      formatButtons[0],
      h("button", { class: "options-button", "aria-expanded": false }, "«Export» ▴"),
      h("button", { class: "link" }, "«Link»"),
      h("div", { class: "options-menu", hidden: "" },
        renderField("«Panel»", h("select", { name: "panel" })),
        renderField("«Title»", h("input", { name: "title", type: "text", maxlength: 200 })),
        renderField("«No title»", h("input", { name: "untitled", type: "checkbox" })),
        renderField("«Dark background»", h("input", { name: "dark", type: "checkbox" })),
        h("div", { class: "buttons" }, formatButtons)),
    ]);
    const menu = root.querySelector(".options-menu"), menuButton = root.querySelector(".options-button");
    const setMenuOpen = (isOpen) => { menu.hidden = !isOpen; menuButton.ariaExpanded = isOpen; };
    menuButton.onclick = () => setMenuOpen(menu.hidden);
    document.addEventListener("click", ({ target }) => root.contains(target) || setMenuOpen(false));
    root.querySelector(".link").onclick = onCopyLink;
    for (const button of this.buttons) {
      button.onclick = () => {
        if (button.ariaBusy) return;
        button.ariaBusy = "true";
        onExport(button.dataset.format);
      };
    }
  }

  get buttons() {
    return this.root.querySelectorAll("[data-format]");
  }

  getField(name) {
    return this.root.querySelector(`[name=${name}]`);
  }

  /** Lists the panels of `scene` in the menu, and enables the buttons if the run has finished. */
  updateMenu(scene, isFinished) {
    const panels = [...scene.rows_above_player, scene.keyframes.at(-1)?.panels ?? [], ...scene.panel_rows].flat();
    const hasCurves = panels.some(({ type }) => type === "plot");
    for (const button of this.buttons) button.disabled = !isFinished || (button.dataset.format === "csv" && !hasCurves);
    const labels = panels.map(({ title, name }, index) => `${index + 1}. ${title || (name ? `«${name}: all frames»` : "«Images»")}`);
    patchChildren(this.getField("panel"), ["«All»", ...labels].map((label, value) => h("option", { value }, label)));
    this.getField("title").placeholder = scene.title;
  }

  /** Returns the fields of ExportOptions for the menu's values and the player `position`. */
  getOptions(position) {
    const title = this.getField("untitled").checked ? "" : this.getField("title").value.trim() || null;
    return { moment: position, title, panel: Number(this.getField("panel").value) || null, dark: this.getField("dark").checked };
  }

  clearBusyState(format) {
    for (const button of this.root.querySelectorAll(`[data-format="${format}"]`)) button.ariaBusy = null;
  }
}
