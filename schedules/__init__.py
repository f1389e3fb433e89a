"""The built-in ImageNet schedules, one YAML file each."""
