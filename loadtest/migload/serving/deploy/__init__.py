"""A layout as files for Docker Compose, Kubernetes and nvidia-mig-parted. No GPU or model is needed."""
