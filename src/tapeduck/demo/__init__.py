"""The whole loop on a small support bot, with no key and no network."""
