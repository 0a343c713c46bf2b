"""Where code runs: episodes on one event loop, and users' sync functions and the model beside it."""
