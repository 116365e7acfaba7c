"""Training a small diffusion model, and the filter that says which of its proposals are final."""
