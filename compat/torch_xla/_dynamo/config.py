"""Settings of the bridge."""

# A promise that no input of a compiled graph is pending. A call that breaks it is an error.
skip_input_data_check = False
