"""What `vitspec init` needs: find the ViTs in a repo by reading it, and write the gate's files."""
