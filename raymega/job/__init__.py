"""What the driver plans and every rank is sent. Nothing here imports torch until a rank asks for its kernels."""
