"""Recording a step and an optimizer on fake tensors, and timing the device at hand."""
