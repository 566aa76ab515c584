"""The quick checks that need no more than what was found in the containers. The controller and the pods share them."""
