"""VMAS, the vectorised multi-agent simulator, as a natively batched env."""
