"""The commands, one file for each verb or family of verbs."""
