#!/bin/sh
#DW create_persistent type=gfs2 capacity=1GiB name=library
echo "made the volume"
