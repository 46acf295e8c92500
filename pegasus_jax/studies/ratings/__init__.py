"""The paper's human rating study: blind sheets, and the table from the filled ones."""
