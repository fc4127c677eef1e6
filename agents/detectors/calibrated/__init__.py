"""The default detector of the deep learners, which calibrates its tests on earlier episodes."""
