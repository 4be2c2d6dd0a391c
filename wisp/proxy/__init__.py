"""The model: the channel to its proxy, with the login and the gate. Begin with channel.py."""
