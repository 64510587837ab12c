"""What the host costs a GPU, measured without one: the whole path, on a stand-in device."""
