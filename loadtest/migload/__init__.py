"""Load testing and capacity planning for inference on partitioned GPUs."""
