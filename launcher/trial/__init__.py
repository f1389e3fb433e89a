"""`doctor --trial`: a small real launch, which checks what no simulation can."""
