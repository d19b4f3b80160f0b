"""The course, the report specs and the recorded measurements. Installed as `forklab_notebooks`."""
