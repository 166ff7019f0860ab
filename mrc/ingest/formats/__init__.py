"""One module per format. Each is imported to test files against it, so none imports anything heavy at the top."""
