"""Work that the ranks of a job do together. Every rank makes the same collective calls, whatever goes wrong."""
