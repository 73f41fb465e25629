"""The sweep of LoRAs, which judges them by their pictures, and the choice among its finalists by eye."""
