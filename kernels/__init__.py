"""The op catalogue, written in the public op language. Import its ops from `opkiln.ops`."""
