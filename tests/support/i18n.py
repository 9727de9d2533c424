"""Detection of untranslated text."""

import re

# Names and symbols, which no catalog translates.
UNTRANSLATED_WORDS = {
    "Heun",
    "Karras",
    "Meng",
    "Song",
    "Wasserstein",
    "log",
    "ref",
    "std",
    "float",
    "bfloat",
    "faces",
    "tiny",
    "demo",
    "ddim",
    "quality",
}
METHOD_NAMES = re.compile("SDEdit|RePaint|DPM-Solver|[Ss]?[Ll]erp")


def find_english_words(text):
    """Return the English words of three or more letters in `text`."""
    return set(re.findall(r"[A-Za-z][a-z]{2,}", METHOD_NAMES.sub("", text))) - UNTRANSLATED_WORDS


# Returns the page's visible text and accessible names, except formulas and Gradio's ARIA labels.
VISIBLE_TEXT_SCRIPT = """() => {
  const visibleElements = [...document.querySelectorAll("body *")]
    .filter((element) => element.checkVisibility() && !element.closest(".katex, svg, style"));
  const texts = visibleElements.flatMap((element) => [...element.childNodes])
    .filter((node) => node.nodeType === Node.TEXT_NODE).map((node) => node.data);
  const accessibleNames = visibleElements.filter((element) => element.closest(".viewer, .picker"))
    .flatMap((element) => [element.ariaLabel, element.title, element.alt]);
  const dropdownValues = visibleElements
    .map((element) => element.matches("input[role]") && element.value);
  return [document.title, ...texts, ...accessibleNames, ...dropdownValues]
    .filter(Boolean).join(" ");
}"""
