"""Who wrote which file of the work dir, and what tasks read. It is recorded once, and looked up everywhere else."""
