"""From a module to a functional ExportedProgram."""
