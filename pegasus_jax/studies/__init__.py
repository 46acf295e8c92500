"""The paper's studies: sweeps, corpus preparation, overlap and ratings."""
