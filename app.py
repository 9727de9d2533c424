"""The entry point of `python app.py` and of a Hugging Face Space. It serves the page."""

from ddim_demo.__main__ import main

if __name__ == "__main__":
    main()
