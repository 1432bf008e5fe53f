#!/bin/sh
# A directive cannot read a variable, so the demo writes the real path into this one.
#DW persistentdw name=library
#DW copy_in source=/lus/global/books/ destination=$DW_PERSISTENT_library/
echo "copied in: $(ls "${DW_PERSISTENT_library:?}")"
