// The image picker. Its value is an example name or an upload id. The picker of an optional image
// has no examples. Gradio supplies `element`, `props` and `trigger`.

const tabElement = element.closest(".tab-view");
const getViewer = () => ddim.viewers.get(tabElement.id.replace("tab-", ""));
const { maxBytes, required } = element.querySelector(".picker").dataset;
const isRequired = required === "true";
let uploadController; // A newer selection aborts the upload, so that a slow upload cannot override it.
let isCameraRequestPending = false;
let lastUploadId = ""; // The server releases this upload once it has accepted its replacement.

/** Sets the value. A new required image resets the tab's strokes and optional images, which refer to it. */
function selectImage(value) {
  uploadController?.abort();
  if (isRequired && value !== props.value) tabElement.dispatchEvent(new Event("imagechange"));
  props.value = value;
  trigger("change");
}

/** Uploads `file`, and selects it once the server has decoded it. A failure keeps the current image. */
async function uploadFile(file) {
  if (!file) return;
  uploadController?.abort();
  const { name, size } = file, maxMegabytes = maxBytes / 1e6;
  if (size > maxBytes) return getViewer().showMessage(`«${name} is larger than ${maxMegabytes} MB.»`, true);
  uploadController = new AbortController();
  const { signal } = uploadController;
  const query = new URLSearchParams({ name, lang: "«en»", page: ddim.pageId, replaces: lastUploadId });
  const url = `${location.pathname.replace(/\/$/, "")}/upload?${query}`;
  getViewer().showMessage("«Uploading»");
  try {
    const response = await fetch(url, { method: "POST", body: file, signal });
    if (!response.ok) throw new Error(`HTTP ${response.status}`);
    const { upload_id: uploadId, error } = await response.json();
    getViewer().showMessage(error ?? "", Boolean(error));
    if (!error) selectImage(lastUploadId = uploadId);
  } catch ({ message }) {
    if (!signal.aborted) getViewer().showMessage(`«${name} could not be uploaded (${message}).»`, true);
  }
}

/** Shows the camera in a modal dialog, and uploads the frame that the user captures. */
async function capturePhoto() {
  if (isCameraRequestPending) return;
  isCameraRequestPending = true;
  let stream;
  try {
    stream = await navigator.mediaDevices.getUserMedia({ video: true });
  } catch (error) {
    const cause = navigator.mediaDevices ? error.message : "«browsers allow it on HTTPS or localhost only»";
    return getViewer().showMessage(`«The camera cannot be used: ${cause}.»`, true);
  } finally {
    isCameraRequestPending = false;
  }
  const dialog = document.createElement("dialog");
  dialog.className = "camera";
  dialog.innerHTML = `<video autoplay playsinline muted></video><form method="dialog">
    <button value="capture" disabled>«Take photo»</button> <button>«Cancel»</button></form>`;
  const [video, captureButton] = dialog.querySelectorAll("video, button");
  video.srcObject = stream;
  video.onplaying = () => { captureButton.disabled = false; captureButton.focus(); };
  dialog.onclose = () => {
    if (dialog.returnValue === "capture") {
      const canvas = document.createElement("canvas");
      Object.assign(canvas, { width: video.videoWidth, height: video.videoHeight });
      canvas.getContext("2d").drawImage(video, 0, 0);
      canvas.toBlob((blob) => uploadFile(new File([blob], "camera.png")));
    }
    stream.getTracks().forEach((track) => track.stop());
    dialog.remove();
  };
  document.body.append(dialog);
  dialog.showModal();
}

element.addEventListener("click", ({ target }) => {
  const buttonData = target.closest("button")?.dataset ?? {};
  if ("source" in buttonData) selectImage(buttonData.source);
  if (buttonData.action === "upload") element.querySelector("input").click();
  if (buttonData.action === "camera") capturePhoto();
});
element.addEventListener("change", ({ target }) => {
  uploadFile(target.files[0]);
  target.value = ""; // Allows the same file to be selected again.
});
if (!isRequired) tabElement.addEventListener("imagechange", () => selectImage(""));
// page.js dispatches this event for a pasted or dropped file.
element.addEventListener("file", ({ detail: file }) => uploadFile(file));
