"""The command line's arguments. Nothing here imports PyTorch, so that help is quick."""
