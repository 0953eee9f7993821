"""Each experiment yields what it observes of one cause. Only its first observation is asked for."""
