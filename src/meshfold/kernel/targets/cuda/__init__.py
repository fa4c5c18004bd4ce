"""The CUDA target: its scheduler, lowering and printer, and two ways to run the text: NVRTC, and an emulator."""
