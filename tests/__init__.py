"""A regular package, so that it wins over the `tests` package that verl installs."""
