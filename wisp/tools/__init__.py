"""What the agent can do, behind one door: the toolbox."""
