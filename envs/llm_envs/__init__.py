"""What produces trajectories: environments, tools, rewards, policies and collectors."""
