"""The servers that an app talks to: the recording proxy, and playback."""
