"""`jaxformers tune`: finding the right and fastest back ends on the user's card."""
