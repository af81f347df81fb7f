"""What every layer needs: the kinds of news, the facts of each GPU, patches and builds."""
