"""Find silent faults in rollouts, from any library."""
