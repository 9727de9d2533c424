// Plays and scrubs a scene's keyframes, without requests to the server.

const PING_PONG_FRAME_MILLISECONDS = 220;
const PLAYBACK_MILLISECONDS = 5500; // The duration of all keyframes, unless the next limit applies.
const MAX_FRAME_MILLISECONDS = 400;

class Player {
  keyframes = [];
  index = Infinity; // Infinity selects the last keyframe, also while more keyframes arrive.
  direction = 1;
  onPositionChange = () => {}; // Called after a seek, and when playback starts or pauses.

  /** `renderPanels` maps the panels of a keyframe to a virtual node. */
  constructor(root, renderPanels) {
    Object.assign(this, { root, renderPanels });
    this.button = root.querySelector(".play");
    this.scrubber = root.querySelector(".scrubber");
    this.button.onclick = () => this.togglePlayback();
    this.scrubber.oninput = () => this.seekToIndex(Number(this.scrubber.value));
  }

  get lastIndex() {
    return this.keyframes.length - 1;
  }

  get visibleIndex() {
    return Math.min(this.index, this.lastIndex);
  }

  get isVisible() {
    return Boolean(this.root.offsetParent);
  }

  /** The position for a link or an export. Undefined at the last keyframe and during playback. */
  get pausedPosition() {
    return this.timer ? undefined : this.keyframes[this.index]?.position;
  }

  /** Replaces the keyframes. Keeps `selectedPosition`, so that runs can be compared at one timestep. */
  loadScene({ keyframes, is_ping_pong: isPingPong }, isFinished) {
    Object.assign(this, { keyframes, isPingPong, isFinished });
    this.setIndex(this.selectedPosition === undefined ? Infinity : this.findNearestIndex(this.selectedPosition));
    this.root.hidden = !keyframes.length;
    this.renderKeyframe();
  }

  /** Returns the index of the keyframe whose position is nearest to `position`. */
  findNearestIndex(position) {
    const distances = this.keyframes.map((keyframe) => Math.abs(keyframe.position - position));
    return distances.indexOf(Math.min(...distances));
  }

  /** Shows the keyframe at `index`, and stores its position for later scenes. */
  selectKeyframe(index) {
    this.setIndex(index);
    this.selectedPosition = this.keyframes[this.index]?.position;
    this.renderKeyframe();
  }

  setIndex(index) {
    this.index = index >= this.lastIndex ? Infinity : Math.max(index, 0);
  }

  /** Updates the panels, the label and the scrubber for the current keyframe. */
  renderKeyframe() {
    const keyframe = this.keyframes[this.visibleIndex];
    if (!keyframe) return;
    patchChildren(this.root.querySelector(".stage"), [this.renderPanels(keyframe.panels)]);
    const isLive = this.index === Infinity && !this.isFinished && !this.isPingPong;
    this.root.querySelector(".keyframe-label").textContent = isLive ? "«latest step»" : keyframe.label;
    Object.assign(this.scrubber, { max: this.lastIndex, value: this.visibleIndex, ariaValueText: keyframe.label });
  }

  seekToIndex(index) {
    this.selectKeyframe(index);
    this.pausePlayback();
  }

  togglePlayback() {
    if (this.timer) this.pausePlayback();
    else this.startPlayback();
  }

  pausePlayback() {
    clearInterval(this.timer);
    this.timer = null;
    this.renderButton();
    this.onPositionChange();
  }

  /** Plays from the current keyframe, or from the first if a one-way scene is at its end. */
  startPlayback() {
    if (this.index === Infinity && !this.isPingPong) this.selectKeyframe(0);
    const interval = this.isPingPong
      ? PING_PONG_FRAME_MILLISECONDS
      : Math.min(MAX_FRAME_MILLISECONDS, PLAYBACK_MILLISECONDS / this.lastIndex);
    this.timer = setInterval(() => this.advanceKeyframe(), interval);
    this.renderButton();
    this.onPositionChange();
  }

  /** Sets the button's translated name, and `data-playing`, which selects its icon. */
  renderButton() {
    this.button.ariaLabel = this.timer ? "«Pause»" : "«Play»";
    this.button.toggleAttribute("data-playing", Boolean(this.timer));
  }

  /** Moves one keyframe if the player is visible. At the end it pauses, or reverses for ping-pong. */
  advanceKeyframe() {
    const isAtEnd = this.index === Infinity;
    if (isAtEnd && !this.isPingPong) return this.pausePlayback();
    if (isAtEnd) this.direction = -1;
    if (this.index === 0) this.direction = 1;
    if (this.isVisible) this.selectKeyframe(this.visibleIndex + this.direction);
  }
}
