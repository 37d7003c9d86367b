"""Everything that touches the device. `model_runner.ModelRunner` puts the parts together."""
