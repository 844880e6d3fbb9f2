"""Tables and charts of result folders, beside the paper's figures."""
