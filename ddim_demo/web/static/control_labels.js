// The labels of Gradio's controls. This file depends on Gradio's markup.

const LABEL_SELECTOR = "[data-testid=block-info], .label-text";

/** Replaces the accessible names that Gradio gives in English. A slider's inputs take its label. */
function updateAccessibleNames() {
  for (const button of document.querySelectorAll(".overflow-menu > button")) button.ariaLabel = "«More tabs»";
  for (const block of document.querySelectorAll(".controls .block:has(> .wrap [type=range])")) {
    for (const input of block.querySelectorAll("input")) input.ariaLabel = block.querySelector(LABEL_SELECTOR).textContent.trim();
  }
}

/** Sets the visible label and the accessible name of `control`, unless it is a custom control. */
function setControlLabel(control, label) {
  const labelElement = control.querySelector(LABEL_SELECTOR);
  if (!labelElement || labelElement.textContent.trim() === label) return;
  labelElement.textContent = label;
  for (const input of control.querySelectorAll("input")) input.ariaLabel = label;
}
