"""From a finding to its cause, its smallest input and a reproducer, by experiment."""
