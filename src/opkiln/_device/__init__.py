"""What all device backends share: the builder, toolchains, launching, emulation and the first-use check."""
