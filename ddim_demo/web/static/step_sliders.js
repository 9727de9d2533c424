// Roughly logarithmic sliders for step counts. Each replaces the range input of a Gradio slider,
// whose number input still holds the value. This file therefore depends on Gradio's markup.

const STEP_COUNTS = [1, 2, 3, 4, 5, 6, 8, 10, 15, 20, 25, 30, 40, 50, 100, 200, 250, 500, 1000, 2000];

/** Creates any missing slider, and syncs each with the value and maximum of its number input. */
function updateStepSliders() {
  for (const block of document.querySelectorAll(".steps")) {
    const numberInput = block.querySelector("[type=number]"), linearSlider = block.querySelector("[type=range]");
    const values = [...STEP_COUNTS.filter((value) => value < numberInput.max), Number(numberInput.max)];
    const slider = block.querySelector(".step-slider") ?? document.createElement("input");
    const distances = values.map((value) => Math.abs(value - numberInput.value));
    Object.assign(slider, { className: "step-slider", type: "range", max: values.length - 1 });
    Object.assign(slider, { value: distances.indexOf(Math.min(...distances)), ariaValueText: numberInput.value });
    slider.oninput = () => {
      numberInput.value = values[slider.value];
      numberInput.dispatchEvent(new Event("input", { bubbles: true }));
    };
    if (!slider.isConnected) linearSlider.after(slider);
  }
}
