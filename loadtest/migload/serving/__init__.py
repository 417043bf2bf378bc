"""From a layout to running Triton servers, or to manifests that start them."""
