"""What a call means: formats, scale layouts and checks, on real, fake or symbolic tensors."""
