"""The command-line tools. Without this file, Detectron2's installed `tools` package hides them."""
