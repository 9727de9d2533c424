"""The Gradio web app. No other package imports Gradio."""
