"""Everything that learns from shots, behind one interface (`base`) and one `registry`."""
