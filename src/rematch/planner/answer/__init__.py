"""From a question to its plan, or to advice where nothing fits."""
