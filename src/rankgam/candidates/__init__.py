"""Score tests that screen candidate components."""
